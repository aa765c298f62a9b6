"""The browser editor.

`session` holds its state, `app` connects that state to the `server`, and the scripts in `page/` render it.
"""
