"""Steps that train taggers, score concepts, and choose among them."""
