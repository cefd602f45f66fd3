"""`cotrain preview`: what the model will see, as a page, a contact sheet or a clip."""
