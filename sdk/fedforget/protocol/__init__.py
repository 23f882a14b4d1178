"""What the server, its clients and the site agents say to each other, written once.

Only `api` needs pydantic. The other modules are plain dataclasses, so that `fedforget.ml` can use
them with torch alone; pydantic reads their bounds from the field metadata.
"""
