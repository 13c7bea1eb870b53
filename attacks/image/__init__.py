"""Support for methods that craft an image, which is then scored as a file, printed, or reproduced with light."""
