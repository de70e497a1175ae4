# Every visible GPU, or CPU workers where there is none.
device: auto
