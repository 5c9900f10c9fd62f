"""Host information and settings: CPU, memory allocators and cache directory."""
