"""A CUDA device that needs no GPU: its tensors claim to be on `cuda:0`, and compute on the CPU.

So the branches for CUDA run, under CUDA's autocast rules, with CUDA's complaints about mixed devices. It says nothing
about kernels, NCCL or speed. `driver.install` changes torch for good, so use it in a process of its own.
"""
