"""Label's own command, run in its environment, but closed to web pages from elsewhere, which could read the scans."""

import importlib

from monailabel.config import settings
from monailabel.main import Main

if __name__ == "__main__":
    # The app reads the origins as it is imported, and start_server fails on any that are still set.
    settings.MONAI_LABEL_CORS_ORIGINS = settings.MONAI_LABEL_CORS_ORIGINS or ["http://own-origin.invalid"]
    importlib.import_module("monailabel.app")
    settings.MONAI_LABEL_CORS_ORIGINS = []
    Main().run()
