"""How flags are read, examples loaded, files written and signals caught. Nothing here imports the loop, or owns it.

The rooms are storage, models, data and settings, and job. Each imports only from those after it, and from the files
beside this one. A function that is called a collective must be called by every rank.
"""
