family: convolution
