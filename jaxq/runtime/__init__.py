"""What every op does around its arithmetic: check arguments, follow shardings, choose a back end and call it."""
