"""Plain data shared by every layer: settings, messages, model shapes and hardware."""
