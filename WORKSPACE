workspace(name = "rollgrad")
