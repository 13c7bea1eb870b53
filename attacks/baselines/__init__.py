"""The four methods that RFCoA's paper compares with: Copy/Paste, TPA, RFLA and CleanSheet."""
