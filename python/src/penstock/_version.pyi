# The build writes the module.
__version__: str
