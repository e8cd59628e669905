"""Winograd and FFT convolution on the channel-blocked layout, and their accuracy guard."""
