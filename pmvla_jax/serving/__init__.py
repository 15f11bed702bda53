"""The wire protocols, the server and its client. No JAX: the server takes any `Actor`."""
