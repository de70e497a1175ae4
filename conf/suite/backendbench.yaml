# The whole GPUMODE/backendbench_tests dataset, from the Hugging Face Hub.
name: backendbench
