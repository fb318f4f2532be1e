"""Plain HTTP: `/predict`, which takes and gives ordinary JSON and uploads, and `/docs`."""
