"""Parameters to and from run folders and safetensors files."""
