family: null
