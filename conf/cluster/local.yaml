# Every free GPU. With embedded Ray, CPU workers where the machine has none.
device: auto
