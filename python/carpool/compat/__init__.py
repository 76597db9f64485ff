"""Drop-in data loaders on `carpool.Batcher`: `compat.aiodataloader` and `compat.strawberry`."""
