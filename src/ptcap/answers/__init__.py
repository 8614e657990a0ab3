"""One module for each question that is asked of a decoded trace. `ptcap.decode` exports them."""
