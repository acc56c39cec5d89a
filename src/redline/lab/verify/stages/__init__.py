"""The stages of a verification: record the idle answers, then ask again at each batch size."""
