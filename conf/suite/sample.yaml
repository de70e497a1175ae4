# 500 rows of the GPUMODE/backendbench_tests dataset, shipped in the package.
name: sample
