"""All that knows a compiler or a device."""
