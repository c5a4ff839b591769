"""Works out the edits that repair a launch, and writes them."""
