"""Long runs against throw-away servers; the test suite runs a short form of each."""
