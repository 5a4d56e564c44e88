"""What scripts/check_gpu.sh runs. docs/gpu.md describes the stages."""
