"""What every other package needs: attribute keys, settings, messages, the error guard and the launch."""
