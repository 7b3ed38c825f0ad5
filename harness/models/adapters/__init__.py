"""One module for each library. `registry` discovers every named subclass of `base.Adapter`."""
