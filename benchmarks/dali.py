"""NVIDIA DALI's CPU pipeline, with the steps of the dataset's torchvision transform."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .measure import Job


def dali(job: Job, threads: int) -> Iterator[Any]:
    """The labels come from a source that ends with each epoch, so DALI reads no further ahead.

    It would otherwise make batches of the next epoch while another contender has its turn.
    """
    from nvidia.dali import fn, pipeline_def, types

    dataset, generator = job.blocking, np.random.default_rng(0)
    normalize = dataset.transform.transforms[-1]

    @pipeline_def(batch_size=job.batch_size, num_threads=threads, device_id=None, seed=0)
    def build() -> Any:
        images, labels = (_files if hasattr(dataset, "samples") else _arrays)(job, generator)
        images = fn.crop_mirror_normalize(
            images,
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in normalize.mean],
            std=[255 * value for value in normalize.std],
            dtype=types.FLOAT,
            output_layout="CHW",
        )
        return images, labels

    pipeline = build()
    for _ in range(job.epochs):
        try:
            while True:
                yield [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()]
        except StopIteration:
            pipeline.reset()


def _files(job: Job, generator: np.random.Generator) -> tuple[Any, Any]:
    """DALI's own reader goes through one shuffled order of the files, and the labels follow it."""
    from nvidia.dali import fn

    order = generator.permutation(len(job.blocking))
    paths, targets = zip(*(job.blocking.samples[index] for index in order), strict=True)
    encoded, _ = fn.readers.file(files=[str(path) for path in paths])
    labels = fn.external_source(list(np.reshape(targets, (-1, job.batch_size))), cycle="raise")
    images = fn.decoders.image_random_crop(encoded, device="cpu", random_area=[0.08, 1.0])
    return fn.resize(images, size=[224, 224]), labels


def _arrays(job: Job, generator: np.random.Generator) -> tuple[Any, Any]:
    from nvidia.dali import fn, types

    pixels, targets = job.blocking.data, np.array(job.blocking.targets)

    def epoch() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for indices in generator.permutation(len(pixels)).reshape(-1, job.batch_size):
            yield pixels[indices], targets[indices]

    images, labels = fn.external_source(epoch, num_outputs=2, cycle="raise", layout=["HWC", ""])
    corner = fn.random.uniform(values=list(range(-4, 5)), shape=[2], dtype=types.INT32)
    crop = {"start": corner, "shape": [32, 32], "axes": [0, 1], "out_of_bounds_policy": "pad"}
    return fn.slice(images, **crop), labels
