"""What a notebook starts with: a session and a lake, of a home, of a log in files, or of generated data."""

from freshfeed.notebook.workspace import Workspace, open_workspace

__all__ = ["Workspace", "open_workspace"]
