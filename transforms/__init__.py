"""The passes, one job a file. `pipeline` names their order."""
