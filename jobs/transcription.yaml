# What is said in each recording. A speech synthesizer made these two.
input: {path: data/recordings.csv, media_paths: [data/audio]}
model: openai/whisper-tiny
request:
  task: transcription
  audio_field: recording
  params: {language: en}
output: ../out/transcription
