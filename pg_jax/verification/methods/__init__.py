"""How an estimator's mean is found: by enumeration, recursion or sampling."""
