"""Small runs that decide a large one: sweeps, comparisons, forecasts and the search for a data mixture."""
