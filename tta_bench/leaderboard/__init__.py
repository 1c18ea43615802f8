"""The leaderboard and the stream study. Only `planning` imports torch; the report needs the stored records alone."""
