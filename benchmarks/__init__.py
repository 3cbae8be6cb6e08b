"""aioloader against its peers. Run from the repository root, on Linux.

python -m benchmarks          rates against DataLoader, SPDL, torchdata.nodes and Grain
python -m benchmarks.costs    start-up, memory and what each feature costs
python -m benchmarks.stages   pipelines of stages against SPDL and Hugging Face datasets
python -m benchmarks.shards   Shards against WebDataset and Hugging Face streaming
python -m benchmarks.host     rate against core count, and ResNet-50's idle share on a GPU
python -m benchmarks.soak     memory, threads and descriptors over a long run
"""
