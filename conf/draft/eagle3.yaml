# Any EAGLE3 head: set draft.path to its hub id or folder.
name: eagle3
