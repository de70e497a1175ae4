family: attention
