"""Tool calling (function calling): what a request offers, the formats of calls, and their parser."""
