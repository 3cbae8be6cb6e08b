import json
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

set_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
loader = DataLoader(range(18), 4, shuffle=True, num_workers=2, multiprocessing_context="fork")
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
seen = []
for batches in (loader, accelerator.skip_first_batches(loader, 2), loader):
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch.float()[:, None]).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        seen.append([accelerator.gather_for_metrics(batch).tolist(), accelerator.sync_gradients])
result = seen, [p.tolist() for p in model.parameters()], torch.rand(()).item()
Path("result-0.json").write_text(json.dumps(result))
