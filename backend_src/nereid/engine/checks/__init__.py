"""Start-up checks that the kernels and graphs compute what plain torch does."""
