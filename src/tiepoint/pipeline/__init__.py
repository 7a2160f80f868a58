"""The search that ties the stages together."""
