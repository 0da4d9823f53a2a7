"""Each API's routes and methods: decode a call, put it to the models, and encode the reply."""
