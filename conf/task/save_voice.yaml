name: save_voice
