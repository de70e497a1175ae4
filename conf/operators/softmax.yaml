family: softmax
