"""`tune report`: runs compared, as data and as one page. Nothing here imports torch."""
