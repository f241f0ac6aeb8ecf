"""Why a running deployment is slow: from the readings around a short window to causes and their costs."""
