"""Tables, figures, pages and exports. Nothing in this package imports torch or a plug-in."""
