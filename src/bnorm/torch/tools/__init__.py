"""The tools that users call on a whole model, such as `convert`, `report` and `fold`."""
