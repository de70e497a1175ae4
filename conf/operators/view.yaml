family: view
