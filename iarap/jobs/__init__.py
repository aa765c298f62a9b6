"""The jobs, from validating inputs to writing results, which every interface runs."""
