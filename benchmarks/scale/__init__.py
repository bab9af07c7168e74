"""The real flow, driver and journal, with stand-ins for Ray and for the GPUs of a large cluster."""
